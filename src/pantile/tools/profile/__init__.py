"""Why a kernel is slow: what `pantile profile` finds out, and its report."""
