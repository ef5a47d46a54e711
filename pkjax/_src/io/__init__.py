"""Reading users' data sets, and saving and loading results."""
