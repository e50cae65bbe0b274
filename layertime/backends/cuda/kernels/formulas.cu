// Each activation's value and slope. The plain forms are in layers/activation.py and
// layers/gates.py. A new one needs a name and two cases here, and a line in activation.py.
// `formula` is always FIXED, so a compiled kernel holds only its own case.

enum Formula {
  IDENTITY, RELU, SIGMOID, TANH, ABS, SOFTPLUS, ELU, SWISH, MISH, CLIP, THRESHOLD, AFFINE, SQUARE,
  ROOT, POWER, EXP, LOG, HARD_SIGMOID, HARD_SWISH, ERF, GELU, GELU_BY_TANH
};

// Typed, because a bare 0.5 would make the whole expression a slow double.
constexpr wide HALF = 0.5, THIRD = 1.0 / 3, SIXTH = 1.0 / 6, ROOT_HALF = 0.7071067811865476;
constexpr wide TWO_OVER_ROOT_PI = 1.1283791670955126;
constexpr wide GELU_LINEAR = 0.7978845608028654, GELU_CUBIC = 0.044715 * 0.7978845608028654;

// Unlike fmin and fmax, these comparisons let a NaN through.
INLINE wide clipped(wide x, wide low, wide high) {
  x = x > high ? high : x;
  return x < low ? low : x;
}

INLINE wide sigmoid(wide x) { return 1 / (1 + exp(-x)); }  // an overflow gives 0, as it should

// tanh(softplus(x)), from one exponential. Beyond 20 it is 1 in any precision.
INLINE wide mish_gate(wide x) {
  wide e = exp(x > 20 ? 20 : x), n = e * (e + 2);
  return n / (n + 2);
}

INLINE wide gaussian_below(wide x) { return HALF * erf(x * ROOT_HALF) + HALF; }
INLINE wide nearly_gaussian_below(wide x) {
  return sigmoid(2 * x * (GELU_CUBIC * x * x + GELU_LINEAR));
}

INLINE wide value_of(int formula, Settings s, wide x) {
  wide line = s.a * x + s.b;
  switch (formula) {
    case RELU: return x > s.b ? s.b : x > 0 ? x : s.a * x;
    case SIGMOID: return sigmoid(x);
    case TANH: return tanh(x);
    case ABS: return fabs(x);
    case SOFTPLUS: return (x > 0 ? x : 0) + log1p(exp(-fabs(x)));
    case ELU: return x > 0 ? x : s.a * expm1(x);
    case SWISH: return x * sigmoid(s.a * x);
    case MISH: return x * mish_gate(x);
    case CLIP: return clipped(x, s.a, s.b);
    case THRESHOLD: return x > s.a;
    case AFFINE: return line;
    case SQUARE: return line * line;
    case ROOT: return sqrt(line);
    case POWER: return pow(line, s.c);
    case EXP: return exp(line);
    case LOG: return s.c * log(line);
    case HARD_SIGMOID: return clipped(line, 0, 1);
    case HARD_SWISH: return x * clipped(x * SIXTH + HALF, 0, 1);
    case ERF: return erf(x);
    case GELU: return x * gaussian_below(x);
    case GELU_BY_TANH: return x * nearly_gaussian_below(x);
    default: return x;
  }
}

// A slope uses x if the layer `reads_bottoms`, y if it `reads_tops`, and never both. ReLU's takes
// either for x, since they have the same sign wherever the layer offers y.
INLINE wide slope_of(int formula, Settings s, wide x, wide y) {
  wide line = s.a * x + s.b;
  switch (formula) {
    case RELU: return x >= s.b ? 0 : x > 0 ? 1 : s.a;
    case SIGMOID: return y * (1 - y);
    case TANH: return 1 - y * y;
    case ABS: return (x > 0) - (x < 0);
    case SOFTPLUS: return sigmoid(x);
    case ELU: return x > 0 ? 1 : s.a * exp(x);
    case SWISH: {
      wide gate = sigmoid(s.a * x);
      return gate * (1 + s.a * x * (1 - gate));
    }
    case MISH: {
      wide gate = mish_gate(x);
      return gate + x * (1 - gate * gate) * sigmoid(x);
    }
    case CLIP: return x >= s.a && x <= s.b;
    case THRESHOLD: return 0;
    case AFFINE: return s.a;
    case SQUARE: return 2 * s.a * line;
    case ROOT: return HALF * s.a * rsqrt(line);
    case POWER: return s.c * s.a * pow(line, s.c - 1);
    case EXP: return s.a * y;
    case LOG: return s.c * s.a / line;
    case HARD_SIGMOID: return y > 0 && y < 1 ? s.a : 0;
    case HARD_SWISH: return x >= 3 ? 1 : x > -3 ? x * THIRD + HALF : 0;
    case ERF: return TWO_OVER_ROOT_PI * exp(-x * x);
    case GELU: return gaussian_below(x) + x * (HALF * GELU_LINEAR) * exp(-HALF * x * x);
    case GELU_BY_TANH: {
      wide gate = nearly_gaussian_below(x);
      return gate + x * gate * (1 - gate) * (6 * GELU_CUBIC * x * x + 2 * GELU_LINEAR);
    }
    default: return 1;
  }
}
