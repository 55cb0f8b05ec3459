/* Precompiled, since every emulated kernel includes them. */
#include <functional>
#include <immintrin.h>
#include <math.h>
