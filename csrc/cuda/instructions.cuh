// Inline PTX: addressing, loads, asynchronous copies and tensor-core products.
#pragma once

#include "launch.cuh"

namespace dynquant {

#ifdef __CUDA_ARCH__
constexpr int kArchitecture = __CUDA_ARCH__ / 10;
#else
constexpr int kArchitecture = 0;
#endif

#if __CUDA_ARCH__ == 900 && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define DYNQUANT_WGMMA 1
#else
#define DYNQUANT_WGMMA 0
#endif

template <typename T>
constexpr bool kIsHalf = std::is_same_v<T, half>;

template <typename T>
constexpr bool kHasTensorCores = kIsHalf<T> || (std::is_same_v<T, bfloat16> && kArchitecture >= 80);

// (value & mask) ^ bits in one instruction. The compiler would spend two on two constants.
__device__ __forceinline__ uint32_t mask_xor(uint32_t value, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(result) : "r"(value), "r"(mask), "r"(bits));
  return result;
}

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return uint32_t(__cvta_generic_to_shared(pointer));
}

// These keep a value in a register. The compiler would work it out again in every turn of a loop, from the
// thread's index upwards, which costs as much as the decoding. Whole warps must call them.
__device__ __forceinline__ uint32_t held(uint32_t value) {
  return __shfl_sync(kAllLanes, value, threadIdx.x);
}

template <typename T>
__device__ __forceinline__ T* held_shared(T* pointer) {
  return static_cast<T*>(__cvta_shared_to_generic(held(shared_address(pointer))));
}

template <typename T>
__device__ __forceinline__ T* held_global(T* pointer) {
  size_t address = __cvta_generic_to_global(pointer);
  asm volatile("" : "+l"(address));
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// `pointer` + `count` * `bytes` bytes in one instruction, which the compiler cannot take apart.
template <typename T>
__device__ __forceinline__ const T* advance(const T* pointer, int count, int bytes = 1) {
  size_t address = __cvta_generic_to_global(pointer);
  asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(address) : "r"(count), "r"(bytes));
  return static_cast<const T*>(__cvta_global_to_generic(address));
}

// Copies 16 bytes to shared memory, or zeros if not `valid`. Before sm_80 the copy is synchronous.
__device__ __forceinline__ void copy_16(void* to, const void* from, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(valid ? 16 : 0)
               : "memory");
#else
  *static_cast<uint4*>(to) = valid ? *static_cast<const uint4*>(from) : uint4{};
#endif
}

#if __CUDA_ARCH__ >= 800
#define DYNQUANT_LOAD "ld.global.L2::256B"
#else
#define DYNQUANT_LOAD "ld.global.L2::128B"
#endif

// Loads up to four words, and has L2 fetch the bytes around them, which will be wanted soon.
template <int kWords>
__device__ __forceinline__ void load_words(uint32_t* to, const uint32_t* from) {
  const size_t address = __cvta_generic_to_global(from);
  if constexpr (kWords == 1) {
    asm volatile(DYNQUANT_LOAD ".u32 %0, [%1];" : "=r"(to[0]) : "l"(address));
  } else if constexpr (kWords == 2) {
    asm volatile(DYNQUANT_LOAD ".v2.u32 {%0, %1}, [%2];" : "=r"(to[0]), "=r"(to[1]) : "l"(address));
  } else {
    asm volatile(DYNQUANT_LOAD ".v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "l"(address));
  }
}

__device__ __forceinline__ void prefetch_to_l1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

// The threads of a block share the copying of `pieces` times 16 bytes.
__device__ __forceinline__ void copy_range(uint4* to, const void* from, int pieces) {
#pragma unroll 1
  for (int i = threadIdx.x; i < pieces; i += blockDim.x) copy_16(to + i, static_cast<const uint4*>(from) + i);
}

// Needs sm_80.
__device__ __forceinline__ void copy_4(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
#endif
}

__device__ __forceinline__ void commit_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's last `kPending` commits.
template <int kPending>
__device__ __forceinline__ void await_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Four 8 x 8 matrices of 16-bit values; each lane gives the address of one row.
__device__ __forceinline__ uint4 load_matrices(const void* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}

#define DYNQUANT_SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define DYNQUANT_SUMS_16(i) \
  DYNQUANT_SUMS_4(i), DYNQUANT_SUMS_4(i + 4), DYNQUANT_SUMS_4(i + 8), DYNQUANT_SUMS_4(i + 12)

// sums [16, 8] += a [16, 16] b [16, 8], over a warp.
template <typename T>
__device__ __forceinline__ void mma(float* sums, const uint4& a, uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define DYNQUANT_MMA(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : DYNQUANT_SUMS_4(0)                                                   \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if constexpr (kIsHalf<T>) {
    DYNQUANT_MMA("f16");
  } else {
    DYNQUANT_MMA("bf16");
  }
#else
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
      : DYNQUANT_SUMS_4(0)
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}

#if DYNQUANT_WGMMA

// Describes rows of 128 bytes whose 16-byte pieces are swizzled by the row's number, in groups of eight rows.
__device__ __forceinline__ uint64_t swizzled_tile(const void* tile) {
  return (shared_address(tile) & 0x3ffff) >> 4 | uint64_t(1) << 16 | uint64_t(1024 >> 4) << 32 |
         uint64_t(1) << 62;
}

// clang-format off
#define DYNQUANT_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define DYNQUANT_LIST_32 DYNQUANT_LIST_16 \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define DYNQUANT_LIST_64 DYNQUANT_LIST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define DYNQUANT_WGMMA_TYPED(type, n, list, inputs, ...)                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" n "k16.f32." type "." type " {" list "}, " inputs   \
               ", 1, 1, 1, 0;" : __VA_ARGS__ : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b))
#define DYNQUANT_WGMMA_SIZED(...) \
  if constexpr (kIsHalf<T>) DYNQUANT_WGMMA_TYPED("f16", __VA_ARGS__); else DYNQUANT_WGMMA_TYPED("bf16", __VA_ARGS__)

// Starts sums [64, kTokens] += a [64, 16] b [16, kTokens], over four warps. Fragments are laid out as for `mma`.
template <typename T, int kTokens>
__device__ __forceinline__ void wgmma(float* sums, const uint4& a, uint64_t b) {
  if constexpr (kTokens == 32) {
    DYNQUANT_WGMMA_SIZED("32", DYNQUANT_LIST_16, "{%16, %17, %18, %19}, %20", DYNQUANT_SUMS_16(0));
  } else if constexpr (kTokens == 64) {
    DYNQUANT_WGMMA_SIZED("64", DYNQUANT_LIST_32, "{%32, %33, %34, %35}, %36", DYNQUANT_SUMS_16(0),
                         DYNQUANT_SUMS_16(16));
  } else {
    DYNQUANT_WGMMA_SIZED("128", DYNQUANT_LIST_64, "{%64, %65, %66, %67}, %68", DYNQUANT_SUMS_16(0),
                         DYNQUANT_SUMS_16(16), DYNQUANT_SUMS_16(32), DYNQUANT_SUMS_16(48));
  }
}
// clang-format on

__device__ __forceinline__ void begin_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void commit_wgmma() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void await_wgmma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving a use of `value` across the asynchronous products that write it.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }

// Makes this thread's finished copies visible to `wgmma`, which reads shared memory by another route.
__device__ __forceinline__ void publish_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

#endif

}  // namespace dynquant
