"""Request and result shapes, and batch file reading."""
