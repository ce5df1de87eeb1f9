"""The quality benchmark: public data sets in, tables and a plot out."""
