"""What every route needs: the socket, guards, bodies, replies and errors."""
