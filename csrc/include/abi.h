#pragma once

// Raise this with any new native function, and any change to one's arguments or to `Weight`, together with
// ABI in dynquant_hf/kernels/native.py. A module with another number is refused at import.
#define DYNQUANT_ABI 5
