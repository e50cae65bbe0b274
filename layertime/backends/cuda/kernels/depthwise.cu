// Depthwise convolution, directly. Filter f reads only channel f / multiplier, so there is no
// matrix to multiply. The result is that of `convolve` in layers/im2col.py.

struct Filters {
  int count, multiplier;
  int x_inner, y_inner;  // see windows.cu

  // How many neighbours in x have neighbours in y.
  INLINE int run() const { return multiplier == 1 ? x_inner : 1; }
};

KERNEL depthwise_forward(idx count, FIXED int lanes, const real* __restrict__ x,
                         const real* __restrict__ weights, real* __restrict__ y, FIXED Filters f,
                         FIXED Window w) {
  produce(y, count, lanes, f.run(), [&](idx i, int n) {
    Pixel out = pixel_at(i, w.outputs(), f.y_inner);
    const real* map = x + start_of(out.map / f.multiplier, w.inputs(), f.x_inner);
    const real* filter = weights + out.map % f.count * w.taps();
    Pack sum = {};
    for_each_tap(out.position, w, [&](int tap, idx from) {
      Pack v = load(map + from * f.x_inner, n);
      EACH_LANE(k, n) sum[k] += (wide)filter[k * w.taps() + tap] * v[k];
    });
    return sum;
  });
}

KERNEL depthwise_data_gradient(idx count, FIXED int lanes, const real* __restrict__ dy,
                               const real* __restrict__ weights, real* __restrict__ dx,
                               FIXED Filters f, FIXED Window w) {
  produce(dx, count, lanes, f.run(), [&](idx i, int n) {
    Pixel in = pixel_at(i, w.inputs(), f.x_inner);
    Pack sum = {};
    for (int copy = 0; copy < f.multiplier; copy++) {
      idx out_map = in.map * f.multiplier + copy;
      const real* map = dy + start_of(out_map, w.outputs(), f.y_inner);
      const real* filter = weights + out_map % f.count * w.taps();
      for_each_reader(in.position, w, [&](int tap, idx output) {
        Pack gradient = load(map + output * f.y_inner, n);
        EACH_LANE(k, n) sum[k] += (wide)filter[k * w.taps() + tap] * gradient[k];
      });
    }
    return sum;
  });
}

// A block takes `across` filters side by side, and one slice of the batch; `parts` is slices ×
// weights. Each thread keeps a sum for every tap in registers, so x and dy are swept only once.
// Filters above 7×7 would run out of registers, and take a sweep for every 49 taps.
KERNEL depthwise_weight_gradient(const real* __restrict__ x, const real* __restrict__ dy,
                                 wide* __restrict__ parts, int images, FIXED int slices,
                                 FIXED int across, FIXED Filters f, FIXED Window w) {
  const int most_taps = 49;
  int held = w.taps() < most_taps ? w.taps() : most_taps, down = BLOCK / across;
  int slice = blockIdx.x % slices, filter = blockIdx.x / slices * across + threadIdx.x % across;
  idx outputs = filter < f.count ? images * w.outputs() : 0;
  for (int first = 0; first < w.taps(); first += held) {
    wide sums[most_taps] = {};
    for (idx i = slice * down + threadIdx.x / across; i < outputs; i += slices * down) {
      idx out_map = i / w.outputs() * f.count + filter, output = i % w.outputs();
      wide gradient = dy[start_of(out_map, w.outputs(), f.y_inner) + output * f.y_inner];
      const real* map = x + start_of(out_map / f.multiplier, w.inputs(), f.x_inner);
#pragma unroll
      for (int t = 0; t < held; t++) {
        idx from = position_under(output, first + t, w);
        if (from >= 0) sums[t] += gradient * (wide)map[from * f.x_inner];
      }
    }
#pragma unroll
    for (int t = 0; t < held; t++) {
      wide sum = block_sum(sums[t], across);
      if ((int)threadIdx.x < across && filter < f.count && first + t < w.taps()) {
        parts[((idx)slice * f.count + filter) * w.taps() + first + t] = sum;
      }
    }
  }
}
