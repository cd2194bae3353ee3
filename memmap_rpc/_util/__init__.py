"""What every layer uses: checks of arguments, deadlines, threads and the timer."""
