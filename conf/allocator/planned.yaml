backend: alloclab.allocators.planned.Planned
plan: null  # the plan.zip of an earlier trial; without it, an uncapped run makes one
cache: true  # reuse the plan of an identical trial
