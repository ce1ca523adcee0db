"""The matrix instruction of each `dot`, and where its operands lie."""
