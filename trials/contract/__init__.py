"""What every allocator must do. `alloclab contract` runs it on any backend, and the tests on ours."""
