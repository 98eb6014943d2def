"""anyq's process on a node. It is shipped as one zipapp, and needs only the standard library of Python 3.9."""
