"""The iterations of a generating model: what each cost, and how far that is from the hardware's limit."""
