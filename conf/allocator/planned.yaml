backend: alloclab.allocators.planned.Planned
plan: null  # the plan.zip of an earlier trial; without it, a dry run makes one
cache: true  # reuse the plan of an identical trial
