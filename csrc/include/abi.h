#pragma once

// Raise this with any change to a native function's arguments or to `Weight`, together with ABI in
// dynquant_hf/kernels/native.py. A module with another number is refused at import.
#define DYNQUANT_ABI 4
