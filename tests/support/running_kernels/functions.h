// CUDA's math functions and intrinsics that the host's libm lacks, written for brevity.
#include <cmath>

namespace on_host {
inline double sinpi(double x) { return x == rint(x) ? 0 * x : sinl(M_PIl * fmod(x, 2)); }
inline double cospi(double x) { return sinpi(0.5 - fabs(fmod(x, 2))); }
inline double rcbrt(double x) { return 1 / cbrt(x); }
inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline double erfcx(double x) {
    if (x < 100) return expl((long double)x * x) * erfcl(x);
    double t = 0.5 / x / x;
    return (1 - t * (1 - 3 * t * (1 - 5 * t))) * M_2_SQRTPI / 2 / x;
}
// Where a function that rises from 0 on reaches y.
template <class F> double solve(F rising, double y) {
    double low = 0, high = 28, middle;
    while (middle = (low + high) / 2, low < middle && middle < high)
        (rising(middle) < y ? low : high) = middle;
    return middle;
}
inline double erfcinv(double y) {
    if (!(y >= 0 && y <= 2)) return NAN;
    if (y > 1) return -erfcinv(2 - y);
    return y ? solve([](double x) { return -erfcl(x); }, -y) : INFINITY;
}
inline double erfinv(double y) {
    return copysign(fabs(y) < 0.5 ? solve(erfl, fabs(y)) : erfcinv(1 - fabs(y)), y);
}
inline double normcdfinv(double p) { return -M_SQRT2 * erfcinv(2 * p); }
// libstdc++ throws for a large argument, where the result has long overflowed.
inline double bessel(int n, double x) { return fabs(x) > 800 ? INFINITY : std::cyl_bessel_i(n, fabs(x)); }
inline double cyl_bessel_i0(double x) { return bessel(0, x); }
inline double cyl_bessel_i1(double x) { return copysign(bessel(1, x), x); }

// A GPU saturates where the host's conversion is undefined.
template <class T> T saturated(double x) {
    using Limits = std::numeric_limits<T>;
    return x >= Limits::max() ? Limits::max() : x <= Limits::min() ? Limits::min() : T(x);
}
}  // namespace on_host

#define FUNCTION(name) \
    template <class T> T name(T x) { return on_host::name(x); } \
    inline float name##f(float x) { return on_host::name(x); }
FUNCTION(sinpi) FUNCTION(cospi) FUNCTION(rcbrt) FUNCTION(normcdf) FUNCTION(normcdfinv)
FUNCTION(erfcx) FUNCTION(erfinv) FUNCTION(erfcinv) FUNCTION(cyl_bessel_i0) FUNCTION(cyl_bessel_i1)
#undef FUNCTION

#define ROUNDED(name, T, how) \
    inline T __float2##name(float x) { return on_host::saturated<T>(how(x)); } \
    inline T __double2##name(double x) { return on_host::saturated<T>(how(x)); }
#define TO(name, T) \
    ROUNDED(name##_rn, T, rint) ROUNDED(name##_rz, T, trunc) \
    ROUNDED(name##_ru, T, ceil) ROUNDED(name##_rd, T, floor)
TO(int, int) TO(uint, unsigned) TO(ll, long long) TO(ull, unsigned long long)
#undef TO
#undef ROUNDED

#define ARITHMETIC(name, sign) \
    inline float __f##name##_rn(float a, float b) { return a sign b; } \
    inline double __d##name##_rn(double a, double b) { return a sign b; }
ARITHMETIC(add, +) ARITHMETIC(sub, -) ARITHMETIC(mul, *) ARITHMETIC(div, /)
#undef ARITHMETIC
#define __fdividef __fdiv_rn
#define __fmaf_rn fmaf
#define __fma_rn fma
// glibc declares these names, and does not export them.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
