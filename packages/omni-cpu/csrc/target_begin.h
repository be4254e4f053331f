// What follows, up to target_end.h, is compiled for the extensions that OMNI_TARGET lists.

#define OMNI_QUOTE_(text) #text
#define OMNI_QUOTE(text) OMNI_QUOTE_(text)
#define OMNI_PRAGMA(text) _Pragma(OMNI_QUOTE(text))

#if defined(OMNI_TARGET) && defined(__clang__)
OMNI_PRAGMA(clang attribute push(__attribute__((target(OMNI_TARGET))), apply_to = function))
#elif defined(OMNI_TARGET)
OMNI_PRAGMA(GCC target(OMNI_TARGET))
#endif
