// The standard headers of the stand-ins, which are precompiled.
#ifndef STANDARD_H
#define STANDARD_H

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#endif
