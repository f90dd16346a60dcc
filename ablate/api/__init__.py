"""The work behind every command and every public function. A module is imported only when it is needed."""
