// Floats by torch's names. The 16-bit ones are handled as bits, so that no header of CUDA's is needed.
#pragma once

enum class Dtype { bfloat16, float16, float32 };
using Bits16 = unsigned short;
