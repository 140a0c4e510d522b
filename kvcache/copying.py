def copy_request(source, request_id, target, new_id):
    target.copy_request(source, request_id, new_id)
