"""Long runs that measure the fleet. `docs/performance.md` has their commands and figures."""
