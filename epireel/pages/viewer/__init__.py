"""`epireel view`: a local web app that shows the report's pages for the store as it is now, and can edit it.

server.py answers the requests, pages.py makes the pages and pictures, and editing.py saves the edits.
"""
