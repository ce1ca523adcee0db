"""What turns a program into something that runs, for each kind of chip."""
