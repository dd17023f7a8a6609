// out = x @ w.T in bf16, by CUTLASS's warp-specialised TMA kernels. The build defines TILE_M,
// TILE_N, CLUSTER_M, CLUSTER_N and PINGPONG.

#include <type_traits>

#include <cutlass/cutlass.h>
#include <cutlass/epilogue/collective/collective_builder.hpp>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/device/gemm_universal_adapter.h>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace gemm = cutlass::gemm;
namespace epilogue = cutlass::epilogue;

using Bf16 = cutlass::bfloat16_t;
using Hopper = cutlass::arch::Sm90;
using TensorCores = cutlass::arch::OpClassTensorOp;
using Rows = cutlass::layout::RowMajor;
using Columns = cutlass::layout::ColumnMajor;
using Tile = cute::Shape<cute::Int<TILE_M>, cute::Int<TILE_N>, cute::_64>;
using Cluster = cute::Shape<cute::Int<CLUSTER_M>, cute::Int<CLUSTER_N>, cute::_1>;
using LoadSchedule = std::conditional_t<PINGPONG, gemm::KernelTmaWarpSpecializedPingpong,
                                        gemm::KernelTmaWarpSpecializedCooperative>;
using StoreSchedule = std::conditional_t<PINGPONG, epilogue::TmaWarpSpecialized,
                                         epilogue::TmaWarpSpecializedCooperative>;
constexpr int kAlignment = 16 / sizeof(Bf16);

// With no addend (void), its shared memory goes to the main loop's stages.
using Store = epilogue::collective::CollectiveBuilder<
    Hopper, TensorCores, Tile, Cluster, epilogue::collective::EpilogueTileAuto, float, float,
    void, Rows, kAlignment, Bf16, Rows, kAlignment, StoreSchedule>::CollectiveOp;
using Stages = gemm::collective::StageCountAutoCarveout<int(sizeof(Store::SharedStorage))>;
using MainLoop = gemm::collective::CollectiveBuilder<
    Hopper, TensorCores, Bf16, Rows, kAlignment, Bf16, Columns, kAlignment, float, Tile, Cluster,
    Stages, LoadSchedule>::CollectiveOp;
using Kernel = gemm::kernel::GemmUniversal<cute::Shape<int, int, int>, MainLoop, Store>;
using Launcher = gemm::device::GemmUniversalAdapter<Kernel>;

template <class Stride>
static Stride row_stride(int columns) {
  Stride stride{};
  cute::get<0>(stride) = columns;
  return stride;
}

// All three matrices are contiguous. Returns null, or why nothing was launched.
extern "C" __attribute__((visibility("default"))) const char* launch(
    const Bf16* x, const Bf16* w, Bf16* out, int m, int n, int k, int along_m, int swizzle,
    int device, int sms, cudaStream_t stream) {
  Launcher::Arguments arguments{};
  arguments.mode = gemm::GemmUniversalMode::kGemm;
  arguments.problem_shape = cute::make_shape(m, n, k);
  arguments.mainloop.ptr_A = x;
  arguments.mainloop.dA = row_stride<Kernel::StrideA>(k);
  arguments.mainloop.ptr_B = w;
  arguments.mainloop.dB = row_stride<Kernel::StrideB>(k);
  arguments.epilogue.thread.alpha = 1;
  arguments.epilogue.thread.beta = 0;
  arguments.epilogue.dC = row_stride<Kernel::StrideC>(n);
  arguments.epilogue.ptr_D = out;
  arguments.epilogue.dD = row_stride<Kernel::StrideD>(n);
  arguments.hw_info.device_id = device;
  arguments.hw_info.sm_count = sms;
  using Raster = decltype(arguments.scheduler.raster_order);
  arguments.scheduler.raster_order = along_m ? Raster::AlongM : Raster::AlongN;
  arguments.scheduler.max_swizzle_size = swizzle;

  if (Launcher::get_workspace_size(arguments) != 0) return "it needs a workspace";
  cutlass::Status status = Launcher::can_implement(arguments);
  if (status != cutlass::Status::kSuccess) return cutlassGetStatusString(status);
  status = Launcher().run(arguments, nullptr, stream);
  return status == cutlass::Status::kSuccess ? nullptr : cutlassGetStatusString(status);
}
