"""What runs the study: parameters, results, notebooks, plots and the command line."""
