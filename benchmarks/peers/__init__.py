"""What people use today, each written as well as its users would write it."""
