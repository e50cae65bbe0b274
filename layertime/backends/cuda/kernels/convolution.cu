// im2col for a chunk of images. Their columns lie side by side, so that each product is one large
// GEMM: `columns` is (channels × taps) × `pitch`, and any places beyond the images hold zeros.

KERNEL im2col(idx count, const real* __restrict__ x, real* __restrict__ columns, int images,
              int channels, idx pitch, Window w) {
  idx pixels = (idx)w.out_height * w.out_width;
  FOR_EACH(i, count) {  // count = channels × pitch
    idx channel = i / pitch, place = i % pitch, image = place / pixels;
    idx map = (image * channels + channel) * w.height * w.width;
    real* out = columns + channel * w.kernel_h * w.kernel_w * pitch + place;
    for_each_tap(place % pixels, w, [&](int tap, idx from) {
      out[tap * pitch] = image < images && from >= 0 ? x[map + from] : (real)0.f;
    });
  }
}

// Each input pixel gathers from the windows that read it, so no two threads write the same place.
KERNEL col2im(idx count, const real* __restrict__ columns, real* __restrict__ dx, int channels,
              idx pitch, Window w) {
  FOR_EACH(i, count) {  // count = the size of dx
    idx line = i / w.width, map = line / w.height;
    const real* in = columns + map % channels * w.kernel_h * w.kernel_w * pitch +
                     map / channels * w.out_height * w.out_width;
    wide sum = 0;
    for_each_reader(line % w.height, i % w.width, w,
                    [&](int tap, idx position) { sum += (wide)in[tap * pitch + position]; });
    dx[i] = sum;
  }
}

// images × filters × pixels, to and from the GEMM's filters × pitch.
KERNEL to_matrix(idx count, const real* __restrict__ y, real* __restrict__ matrix, int images,
                 int filters, idx pixels, idx pitch) {
  FOR_EACH(i, count) {  // count = filters × pitch
    idx place = i % pitch, image = place / pixels;
    matrix[i] = image < images ? y[(image * filters + i / pitch) * pixels + place % pixels] : (real)0.f;
  }
}

KERNEL from_matrix(idx count, const real* __restrict__ matrix, real* __restrict__ y, int filters,
                   idx pixels, idx pitch) {
  FOR_EACH(i, count) {  // count = the size of y
    idx map = i / pixels;
    y[i] = matrix[map % filters * pitch + map / filters * pixels + i % pixels];
  }
}

// Depthwise: filter f reads only channel f / multiplier.

KERNEL depthwise_forward(idx count, const real* __restrict__ x, const real* __restrict__ weights,
                         real* __restrict__ y, int filters, int multiplier, Window w) {
  idx pixels = (idx)w.out_height * w.out_width;
  FOR_EACH(i, count) {
    idx map = i / pixels;
    const real* in = x + map / multiplier * w.height * w.width;
    const real* taps = weights + map % filters * w.kernel_h * w.kernel_w;
    wide sum = 0;
    for_each_tap(i % pixels, w, [&](int tap, idx from) {
      if (from >= 0) sum += (wide)taps[tap] * (wide)in[from];
    });
    y[i] = sum;
  }
}

KERNEL depthwise_data_gradient(idx count, const real* __restrict__ dy,
                               const real* __restrict__ weights, real* __restrict__ dx,
                               int filters, int multiplier, Window w) {
  FOR_EACH(i, count) {
    idx line = i / w.width, first = line / w.height * multiplier;
    wide sum = 0;
    for (idx map = first; map < first + multiplier; map++) {
      const real* in = dy + map * w.out_height * w.out_width;
      const real* taps = weights + map % filters * w.kernel_h * w.kernel_w;
      for_each_reader(line % w.height, i % w.width, w,
                      [&](int tap, idx position) { sum += (wide)taps[tap] * (wide)in[position]; });
    }
    dx[i] = sum;
  }
}

// One block for each weight and slice of the batch; `parts` is slices × weights.
KERNEL depthwise_weight_gradient(const real* __restrict__ x, const real* __restrict__ dy,
                                 wide* parts, int images, int filters, int multiplier, int slices,
                                 Window w) {
  int taps = w.kernel_h * w.kernel_w, weight = blockIdx.x % (filters * taps), tap = weight % taps;
  idx pixels = (idx)w.out_height * w.out_width, slice = blockIdx.x / (filters * taps);
  int down = tap / w.kernel_w * w.dilation_h - w.pad_h;
  int across = tap % w.kernel_w * w.dilation_w - w.pad_w;
  wide sum = 0;
  for (idx i = slice * BLOCK + threadIdx.x; i < images * pixels; i += (idx)slices * BLOCK) {
    idx map = i / pixels * filters + weight / taps, position = i % pixels;
    int row = position / w.out_width * w.stride_h + down;
    int column = position % w.out_width * w.stride_w + across;
    if (inside(row, column, w)) {
      idx from = (map / multiplier * w.height + row) * w.width + column;
      sum += (wide)dy[map * pixels + position] * (wide)x[from];
    }
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) parts[blockIdx.x] = sum;
}
