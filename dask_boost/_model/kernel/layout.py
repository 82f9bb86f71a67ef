"""The columns of a ``Forest``'s two tables, which Numba can take only as plain constants."""

# A tree

ROOT = 0
OUTPUT = 1
"""The margin that it adds to, such as its class."""
TOP_LEVELS = 2
"""The number of levels at which all nodes are tested on all rows. None splits by category."""
DEPTH = 3
TREE_FIELDS = 4

MOST_TOP_LEVELS = 6
"""Testing all nodes of a deeper level would take longer than following each row on its own."""

# A node

LEFT = 0
"""Its left child, which the right one follows. A leaf is its own."""
COLUMN = 1
"""The column of codes that it tests."""
HIGH_BYTE = 2
"""The column with the high byte of those codes, which is all zero unless they are categories."""
BITS = 3
"""Where its bits start in ``Forest.right_bits``."""
SHIFT = 4
"""What is added to a number's code. A 1 wraps ``MISSING`` round to 0, and so sends it left."""
LIMIT = 5
"""A number goes right if its shifted code exceeds this."""
NODE_FIELDS = 6
