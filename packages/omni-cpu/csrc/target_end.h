// Ends what target_begin.h began.

#if defined(OMNI_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
