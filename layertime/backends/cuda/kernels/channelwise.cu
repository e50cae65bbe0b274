// Bias, Scale and BatchNorm, on a blob seen as outer × channels × inner. Channels-last, inner is
// 1. The plain forms are in layers/arithmetic.py and layers/batch_norm.py.

// For each of the n elements from i on, its channel's value.
template <class T>
INLINE Pack per_channel(const T* values, idx i, int n, Divisor channels, idx inner) {
  idx c = i / inner % channels;
  if (inner == 1 && channels.value % n == 0) return load(values + c, n);
  Pack found;
  if (inner >= n) {  // A pack reaches into the next channel at most.
    idx left = inner % n == 0 ? n : inner - i % inner;
    wide own = values[c], next = values[c + 1 < channels.value ? c + 1 : 0];
    EACH_LANE(k, n) found[k] = k < left ? own : next;
  } else {
    EACH_LANE(k, n) found[k] = values[(i + k) / inner % channels];
  }
  return found;
}

// y = x · scale + shift; either may be null.
KERNEL scale_shift(idx count, FIXED int lanes, const real* x, real* y, const real* scale,
                   const real* shift, Divisor channels, FIXED idx inner) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n);
    if (scale) {
      Pack factor = per_channel(scale, i, n, channels, inner);
      EACH_LANE(k, n) v[k] *= factor[k];
    }
    if (shift) add(v, per_channel(shift, i, n, channels, inner), n);
    store(y + i, v, n);
  });
}

struct Range {
  idx first, stop;
};

// One of several slices of `count` items. Each starts on a multiple of `unit`.
INLINE Range slice_of(idx count, idx unit, idx slice, Divisor slices) {
  idx length = ((count + unit - 1) / unit + slices.value - 1) / slices * unit;
  idx first = slice * length;
  return {first, first + length < count ? first + length : count};
}

// Up to three sums for each channel are taken in one sweep. A thread has a pack of each, and the
// results are slices × channels. A sum whose result is null is not wanted.
const int MOST_SUMS = 3;

struct Sums {
  Pack of[MOST_SUMS];
};

struct Parts {
  wide* of[MOST_SUMS];
};

// One block for each slice and channel; `lanes` divides `inner`. add_terms(sums, i, first) adds the
// pack at i, whose channel starts at `first`.
template <class AddTerms>
INLINE void sum_maps(int lanes, Parts parts, idx outer, idx channels, idx inner, Divisor slices,
                     AddTerms add_terms) {
  idx slice = blockIdx.x % slices, c = blockIdx.x / slices;
  Sums sums = {};
  Range own = slice_of(outer * inner, BLOCK * lanes, slice, slices);
  for (idx i = own.first + threadIdx.x * lanes; i < own.stop; i += BLOCK * lanes) {
    add_terms(sums, (i / inner * channels + c) * inner + i % inner, c * inner);
  }
#pragma unroll
  for (int which = 0; which < MOST_SUMS; which++) {
    if (!parts.of[which]) continue;
    wide sum = 0;
    EACH_LANE(k, lanes) sum += sums.of[which][k];
    sum = block_sum(sum);
    if (threadIdx.x == 0) parts.of[which][slice * channels + c] = sum;
  }
}

// The same where inner is 1, so that a channel is a column of a matrix. A block takes `across`
// packs side by side, so that its reads coalesce, and goes down one slice of the rows.
// `lanes` divides the channels.
template <class AddTerms>
INLINE void sum_columns(int lanes, Parts parts, idx rows, Divisor channels, Divisor slices,
                        int across, AddTerms add_terms) {
  idx slice = blockIdx.x % slices, columns = channels.value, down = BLOCK / across;
  idx width = across * lanes, step = gridDim.x / slices * width;
  Range own = slice_of(rows, down, slice, slices);
#pragma unroll 1
  for (idx left = blockIdx.x / slices * width; left < columns; left += step) {
    idx column = left + threadIdx.x % across * lanes;
    Sums sums = {};
    if (column < columns) {
      for (idx row = own.first + threadIdx.x / across; row < own.stop; row += down) {
        add_terms(sums, row * columns + column, column);
      }
    }
#pragma unroll
    for (int which = 0; which < MOST_SUMS; which++) {
      if (!parts.of[which]) continue;
      EACH_LANE(k, lanes) sums.of[which][k] = block_sum(sums.of[which][k], across);
      if ((int)threadIdx.x < across && column < columns) {
        store(parts.of[which] + slice * columns + column, sums.of[which], lanes);
      }
    }
  }
}

// Adds one pack's terms to Σ a and Σ a · b, both taken about `centre`; b may be null.
INLINE void add_products(Sums& sums, const real* a, const real* b, idx i, int n, Pack centre) {
  Pack v = load(a + i, n), factor = b ? load(b + i, n) : centre;
  EACH_LANE(k, n) {
    sums.of[0][k] += v[k] - centre[k];
    sums.of[1][k] += (v[k] - centre[k]) * (factor[k] - centre[k]);
  }
}

// With `centred`, both are taken about the channel's first value, so that a variance cannot cancel.
KERNEL channel_sums(FIXED int lanes, const real* a, const real* b, wide* sums, wide* products,
                    idx outer, idx channels, FIXED idx inner, Divisor slices, int centred) {
  Parts parts = {sums, b ? products : nullptr};
  sum_maps(lanes, parts, outer, channels, inner, slices, [&](Sums& own, idx i, idx first) {
    add_products(own, a, b, i, lanes, filled(centred ? (wide)a[first] : 0));
  });
}

KERNEL column_sums(FIXED int lanes, const real* a, const real* b, wide* sums, wide* products,
                   idx rows, Divisor channels, Divisor slices, FIXED int across, int centred) {
  Parts parts = {sums, b ? products : nullptr};
  auto add_terms = [&](Sums& own, idx i, idx top) {
    add_products(own, a, b, i, lanes, centred ? load(a + top, lanes) : Pack{});
  };
  sum_columns(lanes, parts, rows, channels, slices, across, add_terms);
}

// The second step of sums that have many slices, which one thread would take long to add. It leaves
// the totals in the first slice. A block takes `across` columns of `sums` or of `products`.
KERNEL join_slices(wide* sums, wide* products, idx count, int slices, FIXED int across) {
  wide* parts = blockIdx.x % 2 ? products : sums;
  if (!parts) return;
  idx column = blockIdx.x / 2 * across + threadIdx.x % across;
  wide sum = 0;
  for (int slice = threadIdx.x / across; slice < slices && column < count; slice += BLOCK / across) {
    sum += parts[slice * count + column];
  }
  sum = block_sum(sum, across);
  if ((int)threadIdx.x < across && column < count) parts[column] = sum;
}

KERNEL sum_slices(idx count, const wide* parts, real* out, int slices) {
  FOR_EACH(i, count) out[i] = total(parts, i, count, slices);
}

KERNEL batch_statistics(idx channels, const real* x, const wide* sums, const wide* squares,
                        wide* mean, wide* inverse_std, real* stored_mean, real* stored_variance,
                        real* counter, int slices, idx inner, wide size, wide eps, wide decay,
                        wide gain, wide variance_gain) {
  FOR_EACH(c, channels) {
    wide offset = total(sums, c, channels, slices) / size;
    wide variance = fmax(total(squares, c, channels, slices) / size - offset * offset, (wide)0);
    mean[c] = (wide)x[c * inner] + offset;
    inverse_std[c] = 1 / sqrt(variance + eps);
    if (stored_mean) {
      stored_mean[c] = decay * (wide)stored_mean[c] + gain * mean[c];
      stored_variance[c] = decay * (wide)stored_variance[c] + variance_gain * variance;
    }
    if (counter && c == 0) counter[0] = decay * (wide)counter[0] + 1;
  }
}

KERNEL stored_statistics(idx channels, const real* stored_mean, const real* stored_variance,
                         const real* counter, wide* mean, wide* inverse_std, wide eps) {
  FOR_EACH(c, channels) {
    wide factor = 1;
    if (counter) factor = (wide)counter[0] == 0 ? 0 : 1 / (wide)counter[0];
    mean[c] = stored_mean ? (wide)stored_mean[c] * factor : 0;
    inverse_std[c] = 1 / sqrt((stored_mean ? (wide)stored_variance[c] * factor : 1) + eps);
  }
}

KERNEL normalize(idx count, FIXED int lanes, const real* x, real* y, const wide* mean,
                 const wide* inverse_std, const real* scale, const real* shift, Divisor channels,
                 FIXED idx inner) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    auto of = [&](auto values) { return per_channel(values, i, n, channels, inner); };
    Pack v = load(x + i, n), centre = of(mean), gain = of(inverse_std);
    EACH_LANE(k, n) v[k] = (v[k] - centre[k]) * gain[k];
    if (scale) {
      Pack factor = of(scale), offset = of(shift);
      EACH_LANE(k, n) v[k] = v[k] * factor[k] + offset[k];
    }
    store(y + i, v, n);
  });
}

// From Σ dy and Σ dy · source to the means of dy and of dy · normal. The source is the normalised
// output, or else the input, and then `mean` is not null.
KERNEL normalize_moments(idx channels, const wide* sums, const wide* products, const wide* mean,
                         const wide* inverse_std, wide* moments, real* dscale, real* dshift,
                         int slices, wide size) {
  FOR_EACH(c, channels) {
    wide sum = total(sums, c, channels, slices), along = total(products, c, channels, slices);
    if (mean) along = (along - mean[c] * sum) * inverse_std[c];
    if (dscale) dscale[c] = along;
    if (dshift) dshift[c] = sum;
    moments[c] = sum / size;
    moments[channels + c] = along / size;
  }
}

// `moments` is null when the statistics were stored ones, which the input did not move.
KERNEL normalize_backward(idx count, FIXED int lanes, const real* dy, const real* source, real* dx,
                          const wide* mean, const wide* inverse_std, const wide* moments,
                          const real* scale, Divisor channels, FIXED idx inner) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    auto of = [&](auto values) { return per_channel(values, i, n, channels, inner); };
    Pack gradient = load(dy + i, n), gain = of(inverse_std);
    if (moments) {
      Pack normal = load(source + i, n);
      Pack average = of(moments), along = of(moments + channels.value);
      if (mean) {
        Pack centre = of(mean);
        EACH_LANE(k, n) normal[k] = (normal[k] - centre[k]) * gain[k];
      }
      EACH_LANE(k, n) gradient[k] -= average[k] + normal[k] * along[k];
    }
    if (scale) {
      Pack factor = of(scale);
      EACH_LANE(k, n) gain[k] *= factor[k];
    }
    EACH_LANE(k, n) gradient[k] *= gain[k];
    store(dx + i, gradient, n);
  });
}
