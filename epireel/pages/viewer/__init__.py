"""`epireel view`: a local web app that shows the report's pages for the store as it is now, and can edit it.

server.py answers the requests, and editing.py saves the edits. pages.py makes an episode's page, stills.py its
pictures, and replies.py the plots of a policy's replies.
"""
