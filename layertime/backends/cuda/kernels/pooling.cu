// Forward has a thread for each pack of outputs, and backward one for each pack of inputs, so no
// two threads write the same place. The plain form is the Pooling layer's.

// In both forward kernels `lanes` divides `inner`: the values of a pack share one window.
KERNEL max_pool(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ y,
                int* winners, FIXED Window w, FIXED idx inner) {
  FOR_EACH(pack, count / lanes) {
    idx i = pack * lanes;
    Pixel out = pixel_at(i, w.outputs(), inner);
    const real* map = x + start_of(out.map, w.inputs(), inner);
    Pack best = {};
    Values<int> winner;
    EACH_LANE(k, lanes) winner[k] = -1;
    for_each_tap(out.position, w, [&](int tap, idx from) {
      Pack v = load(map + from * inner, lanes);
      EACH_LANE(k, lanes) {
        if (winner[k] < 0 || v[k] > best[k]) {  // the first of equal maxima
          best[k] = v[k];
          winner[k] = tap;
        }
      }
    });
    store(y + i, best, lanes);
    if (winners) store(winners + i, winner, lanes);
  }
}

KERNEL max_pool_backward(idx count, FIXED int lanes, const real* __restrict__ dy,
                         const int* __restrict__ winners, real* __restrict__ dx, FIXED Window w,
                         FIXED idx inner) {
  produce(dx, count, lanes, inner, [&](idx i, int n) {
    Pixel in = pixel_at(i, w.inputs(), inner);
    idx map = start_of(in.map, w.outputs(), inner);
    Pack sum = {};
    for_each_reader(in.position, w, [&](int tap, idx output) {
      Values<int> winner = load<int>(winners + map + output * inner, n);
      Pack gradient = load(dy + map + output * inner, n);
      EACH_LANE(k, n) sum[k] += winner[k] == tap ? gradient[k] : 0;
    });
    return sum;
  });
}

// The places that an average counts: the map's, with or without its padding.
struct Counted {
  Place first, stop;
};

INLINE int overlap(int output, const Axis& a, int first, int stop) {
  int start = a.under(output, 0), end = start + a.kernel;
  return (end < stop ? end : stop) - (start > first ? start : first);
}

INLINE wide area(idx output, const Window& w, const Counted& c) {
  Place out = output_place(output, w);
  return overlap(out.frame, w.frames, c.first.frame, c.stop.frame) *
         overlap(out.row, w.rows, c.first.row, c.stop.row) *
         overlap(out.column, w.columns, c.first.column, c.stop.column);
}

KERNEL average_pool(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ y,
                    FIXED Window w, FIXED idx inner, FIXED Counted counted) {
  FOR_EACH(pack, count / lanes) {
    idx i = pack * lanes;
    Pixel out = pixel_at(i, w.outputs(), inner);
    const real* map = x + start_of(out.map, w.inputs(), inner);
    Pack sum = {};
    for_each_tap(out.position, w, [&](int, idx from) {
      add(sum, load(map + from * inner, lanes), lanes);
    });
    wide taps = area(out.position, w, counted);
    EACH_LANE(k, lanes) sum[k] /= taps;
    store(y + i, sum, lanes);
  }
}

// Large maps, each averaged to one number. A block takes `across` of them side by side.
KERNEL average_map(const real* __restrict__ x, real* __restrict__ y, idx maps, FIXED idx pixels,
                   FIXED idx inner, FIXED int across) {
  idx map = (idx)blockIdx.x * across + threadIdx.x % across;
  wide sum = 0;
  if (map < maps) {
    const real* in = x + start_of(map, pixels, inner);
    for (idx i = threadIdx.x / across; i < pixels; i += BLOCK / across) sum += (wide)in[i * inner];
  }
  sum = block_sum(sum, across);
  if ((int)threadIdx.x < across && map < maps) y[map] = sum / pixels;
}

KERNEL average_pool_backward(idx count, FIXED int lanes, const real* __restrict__ dy,
                             real* __restrict__ dx, FIXED Window w, FIXED idx inner,
                             FIXED Counted counted) {
  produce(dx, count, lanes, inner, [&](idx i, int n) {
    Pixel in = pixel_at(i, w.inputs(), inner);
    const real* map = dy + start_of(in.map, w.outputs(), inner);
    Pack sum = {};
    for_each_reader(in.position, w, [&](int, idx output) {
      Pack gradient = load(map + output * inner, n);
      wide share = 1 / area(output, w, counted);
      EACH_LANE(k, n) sum[k] += gradient[k] * share;
    });
    return sum;
  });
}
