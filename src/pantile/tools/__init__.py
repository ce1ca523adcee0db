"""What the `pantile` command runs: one package for each tool."""
