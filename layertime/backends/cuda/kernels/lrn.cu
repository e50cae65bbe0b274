// LRN. The plain form is in layers/normalization.py.

// The blob is outer × lines × length × inner. Across channels, the channels are the one line.
// Within a channel, the lines are a map's rows.
struct Neighbours {
  int lines, length, inner, line_reach, reach;
};

// For each of the n elements from i on, Σ term(value) over the places within reach of its own.
template <class T, class Term>
INLINE Pack over_neighbours(const T* values, idx i, int n, const Neighbours& near, Term term) {
  return within_runs(i, n, near.inner, [&](idx first, int taken) {
    int place = first / near.inner % near.length;
    int line = first / near.inner / near.length % near.lines;
    Pack sum = {};
    for (int down = -near.line_reach; down <= near.line_reach; down++) {
      if (line + down < 0 || line + down >= near.lines) continue;
      for (int offset = -near.reach; offset <= near.reach; offset++) {
        if (place + offset < 0 || place + offset >= near.length) continue;
        Pack v = load(values + first + ((idx)down * near.length + offset) * near.inner, taken);
        EACH_LANE(k, taken) sum[k] += term(v[k]);
      }
    }
    return sum;
  });
}

// The usual beta, 0.75, needs only square roots.
INLINE wide inverse_power(wide scale, wide beta, bool usual_beta) {
  return usual_beta ? rsqrt(scale * sqrt(scale)) : pow(scale, -beta);
}

KERNEL lrn(idx count, FIXED int lanes, const real* __restrict__ x, real* __restrict__ y,
           wide* __restrict__ scales, FIXED Neighbours near, wide base, wide alpha, wide beta,
           FIXED int usual_beta) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n), scale = over_neighbours(x, i, n, near, [](wide a) { return a * a; });
    EACH_LANE(k, n) {
      scale[k] = base + alpha * scale[k];
      v[k] *= inverse_power(scale[k], beta, usual_beta);
    }
    store(scales + i, scale, n);
    store(y + i, v, n);
  });
}

KERNEL lrn_ratios(idx count, FIXED int lanes, const real* x, const real* dy, const wide* scales,
                  wide* ratios, wide beta, FIXED int usual_beta) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n), gradient = load(dy + i, n), scale = load(scales + i, n);
    EACH_LANE(k, n) v[k] *= gradient[k] * inverse_power(scale[k], beta, usual_beta) / scale[k];
    store(ratios + i, v, n);
  });
}

KERNEL lrn_backward(idx count, FIXED int lanes, const real* x, const real* dy, const wide* scales,
                    const wide* __restrict__ ratios, real* __restrict__ dx, FIXED Neighbours near,
                    wide alpha, wide beta, FIXED int usual_beta) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n), gradient = load(dy + i, n), scale = load(scales + i, n);
    Pack others = over_neighbours(ratios, i, n, near, [](wide ratio) { return ratio; });
    EACH_LANE(k, n) {
      gradient[k] *= inverse_power(scale[k], beta, usual_beta);
      gradient[k] -= 2 * alpha * beta * v[k] * others[k];
    }
    store(dx + i, gradient, n);
  });
}
