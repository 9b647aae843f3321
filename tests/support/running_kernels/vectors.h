// CUDA's vector types, such as float4, with the alignments that they have on a GPU.
#define VECTORS(name, T) \
    struct name##1 { T x; }; \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; }; \
    struct name##3 { T x, y, z; }; \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##1 make_##name##1(T x) { return {x}; } \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; } \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
#define INTEGERS(name, T) VECTORS(name, signed T) VECTORS(u##name, unsigned T)
INTEGERS(char, char) INTEGERS(short, short) INTEGERS(int, int) INTEGERS(long, long)
INTEGERS(longlong, long long) VECTORS(float, float) VECTORS(double, double)
#undef INTEGERS
#undef VECTORS
