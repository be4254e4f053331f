"""Measures seeded models at their real widths, on several engines and in several precisions."""
