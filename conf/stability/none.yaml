# No stability trick.
{}
