#pragma once

// What the manual's C blocks use without declaring it. See snippets.sh.

#include <stdio.h>

extern float* values;
extern size_t n;
