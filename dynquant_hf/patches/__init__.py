"""Every patch of another library, one file for each library."""
