// Compiled in front of every kernel, as are packs.cu and windows.cu. The host defines STORAGE_BITS
// and INDEX_BITS.

#if STORAGE_BITS == 16
#include <cuda_fp16.h>
typedef __half real;  // how values are stored
typedef float wide;   // how they are computed and summed
#elif STORAGE_BITS == 32
typedef float real;
typedef float wide;
#else
typedef double real;
typedef double wide;
#endif

// 64-bit arithmetic takes several instructions, so it serves only arrays that need it.
#if INDEX_BITS == 32
typedef int idx;
typedef unsigned uidx;
#define HIGH_HALF __umulhi  // of a product
#else
typedef long long idx;
typedef unsigned long long uidx;
#define HIGH_HALF __umul64hi
#endif
typedef unsigned long long seed_t;
typedef signed char int8;

// sources.py writes each kernel's __global__ function, which calls it with a number in the place
// of each FIXED parameter. The compiler can then unroll loops, drop branches, and multiply instead
// of dividing, for which a GPU has no instruction.
#define INLINE __device__ __forceinline__
#define KERNEL INLINE void
#define FIXED
#define BLOCK 256

// A count that differs from layer to layer, such as a DenseNet's channels, would mean hundreds of
// compilations if it were FIXED. So the launcher works out the multiplier, as the compiler would.
struct Divisor {
  idx value;
  uidx multiplier, shift;
};

INLINE idx operator/(idx n, Divisor d) { return (HIGH_HALF(n, d.multiplier) + n) >> d.shift; }
INLINE idx operator%(idx n, Divisor d) { return n - n / d * d.value; }

// An activation's numbers, in the order that activation.py gives them.
struct Settings {
  wide a, b, c;
};

// Unlike fmax, it lets a NaN through.
INLINE wide larger(wide a, wide b) { return a > b || a != a ? a : b; }

// SplitMix64's mixing steps, on a seed and a position. The high bits are the well-mixed ones.
INLINE seed_t mixed(seed_t seed, idx i) {
  seed_t z = seed + ((seed_t)i + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  return (z ^ (z >> 27)) * 0x94d049bb133111ebull;
}

// Neighbouring threads take neighbouring items, so that their accesses coalesce. Most threads go
// round once, so there is nothing to unroll.
#define FOR_EACH(i, count)                                        \
  _Pragma("unroll 1")                                             \
  for (idx i = (idx)blockIdx.x * BLOCK + threadIdx.x; i < (count); i += (idx)gridDim.x * BLOCK)

// Sees a block's threads as a table that is `across` wide, which must divide 32, and combines one
// value from each thread of a column. All must call it, and each gets its own column's result.
template <class Combine>
INLINE wide down_block(wide value, int across, Combine combine) {
  __shared__ wide values[BLOCK];
  const int warp = 32;
  values[threadIdx.x] = value;
  __syncthreads();
  if (threadIdx.x < warp) {
    for (int i = warp; i < BLOCK; i += warp) value = combine(value, values[threadIdx.x + i]);
    values[threadIdx.x] = value;
  }
  __syncthreads();
  int column = threadIdx.x % across;
  value = values[column];
  for (int i = across; i < warp; i += across) value = combine(value, values[column + i]);
  __syncthreads();  // before a later call overwrites the values
  return value;
}

INLINE wide block_sum(wide value, int across = 1) {
  return down_block(value, across, [](wide a, wide b) { return a + b; });
}

// A long sum is cut into slices, to give every block work. `parts` is slices × count.
INLINE wide total(const wide* parts, idx i, idx count, int slices) {
  wide sum = 0;
  for (int slice = 0; slice < slices; slice++) sum += parts[slice * count + i];
  return sum;
}
