"""The process around the API: sockets, HTTP/1.1 connections, logs, start-up and shutdown."""
