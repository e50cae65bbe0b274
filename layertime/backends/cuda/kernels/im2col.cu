// im2col for a chunk of images, so that each product is one large GEMM. The plain forms are
// `im2col` and `col2im` in layers/im2col.py.

struct Groups {
  int count, channels;  // of each group
  int depth;            // channels × taps, and then zeros up to a multiple of 16 bytes
};

// N, C, H, W. The images' columns lie side by side: the matrix is groups × depth × `pitch`, and
// any places beyond the images hold zeros. A pitch is a whole number of packs.

INLINE idx first_row_of(idx channel, const Groups& g, const Window& w) {
  return channel / g.channels * g.depth + channel % g.channels * w.taps();
}

KERNEL im2col(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ columns,
              int images, FIXED idx pitch, FIXED Groups g, FIXED Window w) {
  FOR_EACH(pack, count / lanes) {  // count = channels × pitch
    idx channel = pack * lanes / pitch, place = pack * lanes % pitch;
    real* out = columns + first_row_of(channel, g, w) * pitch + place;
#pragma unroll 1
    for (int tap = 0; tap < w.taps(); tap++) {
      Pack v = {};
      EACH_LANE(k, lanes) {
        idx image = (place + k) / w.outputs(), output = (place + k) % w.outputs();
        idx from = position_under(output, tap, w);
        if (image < images && from >= 0) {
          v[k] = x[(image * g.count * g.channels + channel) * w.inputs() + from];
        }
      }
      store(out + tap * pitch, v, lanes);
    }
    if (channel % g.channels == g.channels - 1) {
      int padding = g.depth - g.channels * w.taps();
      for (int row = 0; row < padding; row++) store(out + (w.taps() + row) * pitch, Pack{}, lanes);
    }
  }
}

// Each input pixel gathers from the windows that read it, so no two threads write the same place.
KERNEL col2im(idx count, FIXED int lanes, const real* __restrict__ columns, real* __restrict__ dx,
              idx pitch, FIXED Groups g, FIXED Window w) {
  produce(dx, count, lanes, 1, [&](idx i, int) {
    Pixel in = pixel_at(i, w.inputs(), 1);
    idx image = in.map / (g.count * g.channels), channel = in.map % (g.count * g.channels);
    const real* rows = columns + first_row_of(channel, g, w) * pitch + image * w.outputs();
    Pack sum = {};
    for_each_reader(in.position, w,
                    [&](int tap, idx output) { sum[0] += (wide)rows[tap * pitch + output]; });
    return sum;
  });
}

// images × filters × pixels, to and from the GEMM's filters × pitch.
KERNEL to_matrix(idx count, FIXED int lanes, const real* __restrict__ y, real* __restrict__ matrix,
                 int images, int filters, FIXED idx pixels, Divisor pitch) {
  produce(matrix, count, lanes, pixels, [&](idx i, int n) {
    idx filter = i / pitch, image = i % pitch / pixels, pixel = i % pitch % pixels;
    return image < images ? load(y + (image * filters + filter) * pixels + pixel, n) : Pack{};
  });
}

KERNEL from_matrix(idx count, FIXED int lanes, const real* __restrict__ matrix,
                   real* __restrict__ y, Divisor filters, FIXED idx pixels, idx pitch) {
  produce(y, count, lanes, pixels, [&](idx i, int n) {
    idx map = i / pixels, image = map / filters, filter = map % filters;
    return load(matrix + filter * pitch + image * pixels + i % pixels, n);
  });
}

// Channels-last. Each output pixel has a row, of groups × depth, and the depth runs over taps and
// then channels, as the filters do. The product is then channels-last as it stands.

template <class Value, class T>
INLINE void copy_to_rows(idx count, int lanes, const T* x, T* rows, const Groups& g,
                         const Window& w) {
  produce(rows, count, lanes, g.channels, [&](idx i, int n) {
    idx row = i / g.depth / g.count, image = row / w.outputs();
    int group = i / g.depth % g.count, tap = i % g.depth / g.channels;
    int channel = group * g.channels + i % g.depth % g.channels;
    idx from = position_under(row % w.outputs(), tap, w);
    if (tap >= w.taps() || from < 0) return Values<Value>{};
    return load<Value>(x + (image * w.inputs() + from) * g.count * g.channels + channel, n);
  });
}

KERNEL im2row(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ rows,
              FIXED Groups g, FIXED Window w) {
  copy_to_rows<wide>(count, lanes, x, rows, g, w);
}

KERNEL row2im(idx count, FIXED int lanes, const real* __restrict__ rows, real* __restrict__ dx,
              FIXED Groups g, FIXED Window w) {
  produce(dx, count, lanes, g.channels, [&](idx i, int n) {
    idx pixel = i / g.channels / g.count, image = pixel / w.inputs();
    int group = i / g.channels % g.count, channel = i % g.channels;
    Pack sum = {};
    for_each_reader(pixel % w.inputs(), w, [&](int tap, idx output) {
      idx row = image * w.outputs() + output;
      add(sum, load(rows + (row * g.count + group) * g.depth + tap * g.channels + channel, n), n);
    });
    return sum;
  });
}

// Each filter's `depth` weights, and then zeros up to `padded`.
KERNEL pad_filters(idx count, const real* __restrict__ weights, real* __restrict__ out,
                   FIXED int depth, FIXED int padded) {
  FOR_EACH(i, count) {
    out[i] = i % padded < depth ? weights[i / padded * depth + i % padded] : (real)0.f;
  }
}

// Adds up the slices of a weight gradient, and drops that padding.
KERNEL sum_padded_slices(idx count, const wide* __restrict__ parts, real* __restrict__ out,
                         int slices, FIXED int depth, FIXED int padded) {
  FOR_EACH(i, count) {
    out[i] = total(parts, i / depth * padded + i % depth, count / depth * padded, slices);
  }
}
