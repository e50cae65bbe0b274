// Any activation of formulas.cu, alone or after a sum. An output may be one of the inputs.

// y = f(x + other); `other` may be null.
KERNEL activate(idx count, FIXED int lanes, const real* x, const real* other, real* y,
                FIXED int formula, Settings settings) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = load(x + i, n);
    if (other) add(v, load(other + i, n), n);
    EACH_LANE(k, n) v[k] = value_of(formula, settings, v[k]);
    store(y + i, v, n);
  });
}

// signal + other is whichever the slope uses, the input or the output; a constant slope has
// neither. The terms of a sum have the same gradient, so `d_other` gets a copy unless it is null.
KERNEL activate_backward(idx count, FIXED int lanes, const real* signal, const real* other,
                         const real* dy, real* dx, real* d_other, FIXED int formula,
                         Settings settings) {
  for_each_pack(count, lanes, [&](idx i, int n) {
    Pack v = signal ? load(signal + i, n) : Pack{}, gradient = load(dy + i, n);
    if (other) add(v, load(other + i, n), n);
    EACH_LANE(k, n) gradient[k] *= slope_of(formula, settings, v[k], v[k]);
    store(dx + i, gradient, n);
    if (d_other) store(d_other + i, gradient, n);
  });
}
