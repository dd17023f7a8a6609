from hopper_gemm.plan.config import Config
from hopper_gemm.plan.plan import make_plan
def choose(problem, card, max_sms=None, batch_invariant=False):
    return Config(tile_n=192 if problem.dtype == "float32" else 256, tile_k=32 if problem.dtype == "tfloat32" else 64, sms=max_sms)
