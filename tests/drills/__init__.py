"""Long runs that measure the fleet. Each is a module to run, and `docs/fleet.md` has its figures."""
