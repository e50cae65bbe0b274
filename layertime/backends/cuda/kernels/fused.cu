// Activations with something for each channel: PReLU's leak, a convolution's bias, or a
// normalisation and a Scale. The plain forms are in layers/fused.py.
//
//     z = (x − mean) · gain + offset + other        y = f(z)
//
// z never goes to memory: backward computes it again.

struct Chain {
  const real *x, *other;  // all but x may be null
  const wide *mean, *gain, *offset;
  const real* leak;  // in the place of ReLU's own
  Divisor channels, leaks;
  idx inner;
  int formula;
  Settings settings;

  // Here and below, the n elements from `like` on have the same channels as those from i on. A
  // sum passes its channel's first, so that the compiler can take these loads out of its loop.
  template <class T>
  INLINE Pack of_channel(const T* values, idx like, int n) const {
    return per_channel(values, like, n, channels, inner);
  }

  INLINE Pack centred(idx i, idx like, int n) const {
    Pack v = load(x + i, n), centre = mean ? of_channel(mean, like, n) : Pack{};
    EACH_LANE(k, n) v[k] -= centre[k];
    return v;
  }

  INLINE Pack z(Pack v, idx i, idx like, int n) const {
    if (gain) {
      Pack factor = of_channel(gain, like, n), shift = of_channel(offset, like, n);
      EACH_LANE(k, n) v[k] = v[k] * factor[k] + shift[k];
    }
    if (other) add(v, load(other + i, n), n);
    return v;
  }

  // For each lane, `settings.a`: its channel's leak, if there are leaks.
  INLINE Pack first_settings(idx like, int n) const {
    return formula == RELU && leak ? per_channel(leak, like, n, leaks, inner) : filled(settings.a);
  }

  INLINE Pack y(Pack z, idx like, int n) const {
    Pack a = first_settings(like, n);
    EACH_LANE(k, n) z[k] = value_of(formula, {a[k], settings.b, settings.c}, z[k]);
    return z;
  }

  INLINE Pack dz(Pack dy, Pack z, idx like, int n) const {
    Pack a = first_settings(like, n), value = y(z, like, n);
    EACH_LANE(k, n) dy[k] *= slope_of(formula, {a[k], settings.b, settings.c}, z[k], value[k]);
    return dy;
  }
};

// `bias` is added to z, unless it is null. y may be x.
KERNEL chain_forward(idx count, FIXED int lanes, const real* bias, real* y, const real* x,
                     const real* other, const wide* mean, const wide* gain, const wide* offset,
                     const real* leak, Divisor channels, Divisor leaks, FIXED idx inner,
                     FIXED int formula, Settings settings) {
  Chain chain = {x, other, mean, gain, offset, leak, channels, leaks, inner, formula, settings};
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack z = chain.z(chain.centred(i, i, n), i, i, n);
    if (bias) add(z, chain.of_channel(bias, i, n), n);
    store(y + i, chain.y(z, i, n), n);
  });
}

// Slices of Σ dz, of Σ dz · (x − mean) and of the leak's gradient, for each channel. Any of the
// three may be null.
KERNEL chain_sums(FIXED int lanes, const real* dy, wide* sums, wide* products, wide* leak_sums,
                  idx outer, Divisor slices, FIXED int across, const real* x, const real* other,
                  const wide* mean, const wide* gain, const wide* offset, const real* leak,
                  Divisor channels, Divisor leaks, FIXED idx inner, FIXED int formula,
                  Settings settings) {
  Chain chain = {x, other, mean, gain, offset, leak, channels, leaks, inner, formula, settings};
  auto add_terms = [&](Sums& own, idx i, idx like) {
    Pack gradient = load(dy + i, lanes), centred = chain.centred(i, like, lanes);
    Pack z = chain.z(centred, i, like, lanes), dz = chain.dz(gradient, z, like, lanes);
    EACH_LANE(k, lanes) {
      own.of[0][k] += dz[k];
      own.of[1][k] += dz[k] * centred[k];
      own.of[2][k] += z[k] > 0 ? 0 : gradient[k] * z[k];
    }
  };
  Parts parts = {sums, products, formula == RELU ? leak_sums : nullptr};
  if (inner == 1) {
    sum_columns(lanes, parts, outer, channels, slices, across, add_terms);
  } else {
    sum_maps(lanes, parts, outer, channels.value, inner, slices, add_terms);
  }
}

// `moments` is null unless the statistics are the batch's. `d_other` gets a copy, or is null.
KERNEL chain_backward(idx count, FIXED int lanes, const real* dy, const wide* moments, real* dx,
                      real* d_other, const real* x, const real* other, const wide* mean,
                      const wide* gain, const wide* offset, const real* leak, Divisor channels,
                      Divisor leaks, FIXED idx inner, FIXED int formula, Settings settings) {
  Chain chain = {x, other, mean, gain, offset, leak, channels, leaks, inner, formula, settings};
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack centred = chain.centred(i, i, n);
    Pack gradient = chain.dz(load(dy + i, n), chain.z(centred, i, i, n), i, n);
    if (moments) {  // every input also moved the mean and the variance
      Pack average = chain.of_channel(moments, i, n);
      Pack along = chain.of_channel(moments + channels.value, i, n);
      EACH_LANE(k, n) gradient[k] -= average[k] + centred[k] * along[k];
    }
    if (gain) {
      Pack factor = chain.of_channel(gain, i, n);
      EACH_LANE(k, n) gradient[k] *= factor[k];
    }
    store(dx + i, gradient, n);
    if (d_other) store(d_other + i, gradient, n);
  });
}

template <class T>
INLINE wide value_or(const T* values, idx c, wide absent) {
  return values ? (wide)values[c] : absent;
}

// The normalisation's own scale and shift, and then the Scale's, as one gain and one offset.
KERNEL join_affines(idx channels, const wide* inverse_std, const real* own_scale,
                    const real* own_shift, const real* scale, const real* shift, wide* gain,
                    wide* offset) {
  FOR_EACH(c, channels) {
    wide factor = value_or(scale, c, 1);
    gain[c] = value_or(inverse_std, c, 1) * value_or(own_scale, c, 1) * factor;
    offset[c] = value_or(own_shift, c, 0) * factor + value_or(shift, c, 0);
  }
}

// From the first two sums of `chain_sums` to the gradients of those four, and to `moments`.
KERNEL affine_gradients(idx channels, const wide* sums, const wide* products, int slices,
                        wide size, const wide* inverse_std, const real* own_scale,
                        const real* own_shift, const real* scale, real* d_own_scale,
                        real* d_own_shift, real* dscale, real* dshift, wide* moments) {
  FOR_EACH(c, channels) {
    wide inverse = value_or(inverse_std, c, 1), factor = value_or(scale, c, 1);
    wide sum = total(sums, c, channels, slices);
    wide along = total(products, c, channels, slices) * inverse;  // Σ dz · normalised x
    if (d_own_scale) d_own_scale[c] = factor * along;
    if (d_own_shift) d_own_shift[c] = factor * sum;
    if (dscale) dscale[c] = value_or(own_scale, c, 1) * along + value_or(own_shift, c, 0) * sum;
    if (dshift) dshift[c] = sum;
    moments[c] = sum / size;
    moments[channels + c] = along * inverse / size;
  }
}

// One block for each of `count` sums, which may be one leak for all channels and so be long.
KERNEL leak_gradient(const wide* parts, real* out, idx count, idx slices) {
  wide sum = 0;
  for (idx slice = threadIdx.x; slice < slices; slice += BLOCK) {
    sum += parts[slice * count + blockIdx.x];
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) out[blockIdx.x] = sum;
}
