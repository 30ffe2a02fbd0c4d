"""The uncertainty methods that the paper compares, one per file, all subclasses of `Method`."""
