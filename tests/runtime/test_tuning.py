import json
import shutil

import pytest

import hopper_gemm as hg
from hopper_gemm.plan.card import H100, H200
from hopper_gemm.runtime import tuning
from tests.helpers import FP32, ROOT, meta, problem_for

OPERANDS = meta(1000, 2000, 3000)
PROBLEM = problem_for(*OPERANDS)
TUNED = hg.Config.parse(
    "tile_m=64,tile_n=48,tile_k=32,stages=3,cluster=1x2,hybrid=false,traversal=raster,"
    "supertile_m=1024,pingpong=true,stream_k=true,max_splits=2"
)


def test_a_version_1_file_opens_whole(tuning_file):
    shutil.copy(ROOT / "tests/data/tuning-v1.json", tuning_file)
    assert hg.explain(*OPERANDS).config == TUNED
    assert hg.explain(*meta(1000, 2000, 3008)).config != TUNED


def test_recording_keeps_other_cards_and_problems(tuning_file):
    other = problem_for(*meta(8, 8, 8))
    tuning.record(H100, {PROBLEM: TUNED})
    tuning.record(H100, {other: hg.Config(cluster=1)})
    tuning.record(H200, {PROBLEM: hg.Config()})
    found = [tuning.lookup(*key) for key in [(PROBLEM, H100), (other, H100), (PROBLEM, H200)]]
    assert found == [TUNED, hg.Config(cluster=1), hg.Config()]


def test_options_and_configs_override_the_file(tuning_file):
    tuning.record(H100, {PROBLEM: TUNED})
    assert hg.explain(*OPERANDS, config=hg.Config()).config == hg.Config()
    with hg.options(batch_invariant=True):
        config = hg.explain(*OPERANDS).config
    assert not config.stream_k and not config.reverse_k
    with hg.options(max_sms=1):
        assert hg.explain(*OPERANDS).config.sms == 1


def test_an_entry_that_cannot_run_warns_once_and_is_passed_over(tuning_file):
    planned = hg.explain(*OPERANDS).config
    tuning.record(H100, {PROBLEM: hg.Config(stages=9)})
    with pytest.warns(UserWarning, match="1000x2000x3000.* cannot run.*fewer stages") as caught:
        assert hg.explain(*OPERANDS).config == hg.explain(*OPERANDS).config == planned
    assert len(caught) == 1


def with_cards(cards, version=1):
    return f'{{"format": "hopper-gemm tuning", "version": {version}, "cards": {cards}}}'


@pytest.mark.filterwarnings("error")
def test_a_tuned_width_is_kept_and_passed_over_where_it_cannot_be_used(tuning_file):
    tuning.record(H100, {PROBLEM: hg.Config(width=136, swap_ab=True)})
    assert hg.explain(*OPERANDS).config.width == 136
    assert hg.explain(*OPERANDS, epilogue=hg.epilogues.RowMax()).config.width is None


def test_recording_keeps_what_was_typed(tuning_file):
    tuning_file.write_text(with_cards('{"X": {"8x8x8": {"tile_m": 64}}}, "note": "mine"'))
    tuning.record(H100, {PROBLEM: TUNED})
    document = json.loads(tuning_file.read_text())
    assert document["note"] == "mine" and document["cards"]["X"] == {"8x8x8": {"tile_m": 64}}
    with pytest.warns(UserWarning, match="no product has the key '8x8x8'"):
        assert tuning.lookup(PROBLEM, H100) == TUNED


def test_recording_refuses_to_choose_between_repeated_keys(tuning_file):
    tuning_file.write_text(with_cards('{"X": {}, "X": {}}'))
    with pytest.raises(ValueError, match="X twice"):
        tuning.record(H100, {PROBLEM: TUNED})


@pytest.mark.parametrize(
    "text",
    [
        *("", "{", "[]", "[" * 100_000, '{"format": "x"}'),
        *(with_cards("{}", version) for version in (99, 0, "NaN", '"1"', "9" * 5000)),
        *map(with_cards, ["[]", '{"X": 1}', '{"X": {"y": null}}', '{"X": {"y": {"\\u001b": 1}}}']),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_file_warns_and_is_never_overwritten(tuning_file, text):
    tuning_file.write_text(text)
    with pytest.warns(UserWarning, match="cannot read the tuning file") as caught:
        assert hg.explain(*OPERANDS).config and hg.explain(*meta(8, 8, 8)).config
    assert len(caught) == 1 and str(caught[0].message).isprintable()
    with pytest.raises(ValueError, match="Mend or delete"):
        tuning.record(H100, {PROBLEM: TUNED})
    assert tuning_file.read_text() == text


def test_fp32_that_is_split_in_the_kernel_is_tuned_for_each_layout(tuning_file):
    a, b = meta(8, 2560, 1352, FP32)
    nt, nn = problem_for(a, b), problem_for(a, b.contiguous())
    in_kernel = hg.Config(tile_m=64, tile_n=16, cluster=None, presplit=False)
    tuning.record(H100, {nt: in_kernel})
    assert (tuning.lookup(nt, H100), tuning.lookup(nn, H100)) == (in_kernel, None)
    tuning.record(H100, {nt: hg.Config()})
    assert tuning.lookup(nn, H100) == hg.Config()
    tuning.record(H100, {nn: in_kernel})
    assert (tuning.lookup(nt, H100), tuning.lookup(nn, H100)) == (hg.Config(), in_kernel)
