// Kernels that treat blobs as flat lists. An output may be one of the inputs. The plain forms are
// in layers/activation.py, layers/arithmetic.py and layers/routing.py.

// A random number in [0, 1) from a seed and a position. It needs no state, so dropout's backward
// can draw the same mask again instead of storing it.
INLINE float random_at(seed_t seed, idx i) {
  return (unsigned)(mixed(seed, i) >> 40) * (1.f / 16777216);
}

// A graph replays each launch with the same arguments, so seeds come from a counter on the card.
KERNEL next_seed(idx count, seed_t* counter, seed_t* seeds) {
  FOR_EACH(i, count) seeds[i] = mixed(counter[i]++, 0);
}

// The mask is drawn in Caffe's order, so that both layouts drop the same values.
KERNEL dropout(idx count, FIXED int lanes, const real* x, real* y, const seed_t* seeds, wide rate,
               wide gain, FIXED idx pixels, FIXED idx inner) {
  seed_t seed = seeds[0];
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n);
    EACH_LANE(k, n) {
      v[k] = random_at(seed, in_caffe_order(i + k, pixels, inner)) >= rate ? v[k] * gain : 0;
    }
    store(y + i, v, n);
  });
}

KERNEL uniform(idx count, real* out, const seed_t* seeds) {
  FOR_EACH(i, count) out[i] = random_at(seeds[0], i);
}

// out = p · a + q · b; b may be null.
KERNEL weighted_sum(idx count, FIXED int lanes, real* out, const real* a, const real* b, wide p,
                    wide q) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack sum = load(a + i, n), term = b ? load(b + i, n) : Pack{};
    EACH_LANE(k, n) sum[k] = p * sum[k] + q * term[k];
    store(out + i, sum, n);
  });
}

KERNEL product(idx count, FIXED int lanes, real* out, const real* a, const real* b) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(a + i, n), factor = load(b + i, n);
    EACH_LANE(k, n) v[k] *= factor[k];
    store(out + i, v, n);
  });
}

// `winners` records which bottom gave the maximum. If a is a running maximum, a_index is -1.
KERNEL maximum(idx count, FIXED int lanes, real* out, int* winners, const real* a, const real* b,
               int a_index, int b_index) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack best = load(a + i, n), rival = load(b + i, n);
    Values<int> winner;
    EACH_LANE(k, n) winner[k] = a_index;
    if (a_index < 0) winner = load<int>(winners + i, n);
    EACH_LANE(k, n) {
      if (rival[k] > best[k]) {
        best[k] = rival[k];
        winner[k] = b_index;
      }
    }
    store(out + i, best, n);
    store(winners + i, winner, n);
  });
}

KERNEL maximum_backward(idx count, FIXED int lanes, const real* dy, const int* winners, real* dx,
                        int bottom) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack gradient = load(dy + i, n);
    Values<int> winner = load<int>(winners + i, n);
    EACH_LANE(k, n) gradient[k] = winner[k] == bottom ? gradient[k] : 0;
    store(dx + i, gradient, n);
  });
}

// Concat and Slice: a part's rows of `length`, at `offset` in the whole's rows of `pitch`.
// `lanes` divides all three.
KERNEL copy_part(idx count, FIXED int lanes, real* whole, real* part, Divisor length, idx pitch,
                 idx offset, int into_whole) {
  FOR_EACH(pack, count / lanes) {
    idx i = pack * lanes, place = i / length * pitch + offset + i % length;
    if (into_whole) {
      store(whole + place, load(part + i, lanes), lanes);
    } else {
      store(part + i, load(whole + place, lanes), lanes);
    }
  }
}

// Copies outer × inner × pixels to outer × pixels × inner.
KERNEL transpose(idx count, FIXED int lanes, const real* __restrict__ from, real* __restrict__ to,
                 FIXED idx pixels, FIXED idx inner) {
  produce(to, count, lanes, 1, [&](idx i, int) {
    return load(from + in_caffe_order(i, pixels, inner), 1);
  });
}
