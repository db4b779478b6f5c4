"""Every number that steers the planner, with its reason.

Work is counted in steps and never timed, so a trace gets the same plan on every machine. A step is about a nanosecond
of one core's work. The counts need only be roughly right: they decide how long planning takes, not whether it is sound.
"""

from __future__ import annotations

# How much work a plan may take. For up to a million events, this comes to about 20 s at most.

GREEDY_STEPS_A_BLOCK = 10_000  # for shrinking and greedy packing, which have to look at every block
LEAST_GREEDY_STEPS = 5 * 10**9  # a short trace can still have thousands of blocks live at once
LAST_RESORT_STEPS_A_BLOCK = 10_000  # an overdraft, so that every stretch gets a greedy order or two
SEARCH_STEPS = 10 * 10**9  # for all searches together, plus what greedy packing saved or less what it overdrew
ONE_SEARCH_STEPS = 5 * 10**9  # one search on one stretch: those that succeed take far fewer
ONE_SEARCH_SHARE = 0.5  # and at most this much of what is left, so that one hopeless stretch cannot take it all
CLOSE_ENOUGH = 0.002  # one page too many is not worth a search if the plan stays this close to peak live

# What work in Python and in omnimalloc counts as. The native files count their own.

STEPS_A_LOOKUP = 10_000  # finding a stretch among those already packed
STEPS_A_CALL = 100_000  # the array operations around any attempt, however few its blocks
STEPS_TO_SHRINK_A_BLOCK = 300  # a few sorts and sums over the stretch
OMNIMALLOC_STEPS_A_BLOCK = 5_000  # it takes and returns a Python object for each
OMNIMALLOC_STEPS_A_PAIR = 200  # of blocks that are live together: each greedy order sorts every block's neighbours
EXACT_STEPS_A_NODE_A_BLOCK = 50  # a node of the exact search tries each block as the next one
EXACT_STEPS_A_NODE_A_PAIR = 1  # and works out what that does to the blocks it meets

# Shrinking a stretch (blocks.py).

MOST_BLOCKS_UNSHRUNK = 48  # so few are packed faster than they are shrunk
LONG_LIFE_SHARE = 0.25  # of a stretch; a shorter-lived block would leave an address of its own idle for too long
LEAST_LIST_LENGTH = 8  # fewer equal blocks are likely a coincidence, and joining them gains little
MOST_LIST_GAP = 64  # blocks between two members of a list: room for the temporaries that compute one chunk
TEMPORARY_LIVES = (64, 24, 10, 4)  # in blocks; a longer one folds more, but is likelier to raise the peak
MOST_LEFT_BY_FOLDING = 0.5  # a fold that leaves more of the blocks is not worth the freedom that it takes away

# Greedy packing (greedy.py).

MOST_BLOCKS_PACKED_WHOLE = 50_000  # a longer stretch is packed as it is only if it cannot be shrunk
MOST_OMNIMALLOC_PAIRS = 10_000_000  # it lists them all in memory

# Which stretches are searched (searches.py).

MOST_BLOCKS_SEARCHED = 20_000  # with more, no search gets anywhere in its steps
MOST_REINSERTION_PAIRS = 300_000  # every move restacks them all, and it takes thousands of moves
MOST_EXACT_PAIRS = 3_000_000  # the exact search keeps several copies of them

# Repeating layers (periodic.py, native/circle.cpp).

LONGEST_PERIOD = 100  # in blocks: more than a transformer layer has left after folding
LEAST_PERIODS = 8  # the exact search can manage fewer
LEAST_REPEATING_SHARE = 0.7  # of the blocks; the first and last layers differ from the rest
NEGLIGIBLE_SHARE = 0.005  # of the room; smaller blocks fit into gaps afterwards, and would only slow the search
PERIODS_IN_A_CIRCLE = (1, 2, 3, 4, 5, 6)  # a tight packing may repeat only every few layers
MOST_CIRCLE_BLOCKS = 120  # beyond this, backtracking does not finish
CIRCLE_TRIES_A_TURN = 10  # then a circle of another length has its turn, since some lengths have no packing
CHOICES_A_CIRCLE_TRY = 1000  # a try that takes more went wrong early, and a new order is the quicker cure
CIRCLE_NOISE_PERCENT = 70  # long-lived blocks go first, with lifetimes blurred by this much so that tries differ
MENDING_SHARE = 0.05  # of the search's steps, to fit the ends around one circle's packing; another may be easier

# Moving blocks (native/reinsert.cpp).

REINSERTION_SHARE = 0.25  # of the search's steps: it succeeds early or not at all
MOST_MOVED = 6  # blocks in one move: enough to swap two small stacks
NEARBY_BLOCKS = 20  # half of those moved start this close to the one that is too high, since they hem it in
DRAWS_A_MOVE = 200  # ends the choosing where few blocks meet that one

# The fullest moments (peaks.py).

PEAK_SHARES = (0.03, 0.1, 0.25, 0.01, 0.06, 0.17)  # too few moments miss the hard part, and too many are no easier
MOST_STACKS = 3000  # more are no easier than the whole stretch
STEPS_TO_PIN_A_BLOCK = 10_000  # it is compared with every block that starts in its life

# The exact search (exact.py).

FIRST_NODES_A_BLOCK = 2  # it takes one for each block even if it never backtracks
NODE_GROWTH = 4  # from one round to the next, so that the earlier rounds together cost a third of the last
