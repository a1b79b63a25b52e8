#pragma once

// Ends the reason why a backend is unavailable, if another build would have it. The command knows
// such a backend by this. A macro, so that it joins a literal.
#define KVATTN_SEE_INFO "; `kvattn info` says how to get it"
