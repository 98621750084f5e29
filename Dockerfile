# docker build -t headrace .                               for the CPU
# docker build -t headrace --build-arg EXTRAS='[cuda]' .   or [cuda12], or [cuda,ray]
FROM python:3.12-bookworm AS build
ARG EXTRAS=""
COPY . /source
RUN python -m venv /opt/headrace && /opt/headrace/bin/pip install --no-cache-dir "/source${EXTRAS}"

FROM python:3.12-slim-bookworm
COPY --from=build /opt/headrace /opt/headrace
# The NVIDIA Container Toolkit mounts libcuda for "compute", and NVML for "utility".
ENV PATH=/opt/headrace/bin:$PATH XDG_CACHE_HOME=/cache NVIDIA_DRIVER_CAPABILITIES=compute,utility
RUN useradd --create-home headrace && install -d -o headrace /cache
USER headrace
VOLUME /cache
EXPOSE 8000
ENTRYPOINT ["headrace"]
CMD ["--help"]
