/* Precompiled, since it takes longer to read than most kernels do to compile. */
#include <immintrin.h>
